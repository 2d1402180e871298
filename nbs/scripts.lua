-- Quarto adds blocking RequireJS and jQuery scripts from a CDN to any page with an HTML output, such as a DataFrame.
-- Only Jupyter widgets need them, and the site has none.
local function remove_widget_scripts(block)
  if block.text:match("requirejs") then
    return {}
  end
end

function Meta(metadata)
  for index, blocks in ipairs(metadata["header-includes"] or {}) do
    metadata["header-includes"][index] = pandoc.Blocks(blocks):walk({ RawBlock = remove_widget_scripts })
  end
  return metadata
end
