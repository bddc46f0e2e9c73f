import java.io.File;
import javax.imageio.ImageIO;
import loci.common.DebugTools;
import loci.formats.MetadataTools;
import loci.formats.gui.BufferedImageReader;

/** Saves each level of a slide as Bio-Formats reads it, and prints its scale and objective power. */
public class ReadLevels {
  public static void main(String[] arguments) throws Exception {
    DebugTools.setRootLevel("ERROR");
    var metadata = MetadataTools.createOMEXMLMetadata();
    try (var reader = new BufferedImageReader()) {
      reader.setMetadataStore(metadata);
      reader.setFlattenedResolutions(false);
      reader.setId(arguments[0]);
      System.out.println("mpp " + metadata.getPixelsPhysicalSizeX(0).value());
      System.out.println("power " + metadata.getObjectiveNominalMagnification(0, 0));
      for (int level = 0; level < reader.getResolutionCount(); level++) {
        reader.setResolution(level);
        ImageIO.write(reader.openImage(0), "png", new File(arguments[1], level + ".png"));
      }
    }
  }
}
