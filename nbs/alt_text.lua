-- Quarto turns a Markdown image's description into a caption and leaves `alt` empty. Use it for both.
function Figure(figure)
  local caption = pandoc.utils.stringify(figure.caption.long)
  return figure:walk({ Image = function(image)
    image.attributes["fig-alt"] = image.attributes["fig-alt"] or caption
    return image
  end })
end
