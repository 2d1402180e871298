-- Render the Colab badge as a button, so that the site loads no image from another host.
local function is_badge(image)
  return image.src:match("colab%-badge")
end

local function replace_badge(block)
  local url
  block:walk({ Link = function(link)
    link:walk({ Image = function(image) url = is_badge(image) and link.target end })
  end })
  if url then
    return pandoc.Para(pandoc.Link("Open in Colab", url, "", { class = "btn btn-outline-primary btn-sm" }))
  end
end

-- Quarto converts an image that is alone in its paragraph to a figure.
return { { Figure = replace_badge }, { Para = replace_badge } }
